"""What commands do. A job is picklable, lists its files, and returns one record."""
