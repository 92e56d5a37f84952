"""The run at full size, with hollow tensors, that shows how much memory a job needs."""
