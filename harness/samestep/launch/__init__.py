"""Starting ranks, watching them and making sure that they end."""
