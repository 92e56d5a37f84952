"""The tiny models, tokenizer and rows that stand in for real ones."""
