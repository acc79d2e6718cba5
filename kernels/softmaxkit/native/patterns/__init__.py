"""How entries are brought into vectors: a module for each way that rows can lie in memory."""
