"""What the recipes are built from: tiny models, made-up rows, and the `Run` that hands them out."""
