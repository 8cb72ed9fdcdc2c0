"""What a GPU needs of the code, checked without one."""
