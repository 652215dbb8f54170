"""Starting ranks, their process groups, and noticing a rank that is lost."""
