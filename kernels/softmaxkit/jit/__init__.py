"""What every generated kernel is made with: a builder of vector code, its functions, a compiler and threads."""
