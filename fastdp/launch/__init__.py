"""Starting the ranks of a job, and supervising them."""
