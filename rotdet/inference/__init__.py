"""Detection on whole scenes."""
