"""The replacements for `torch.cuda` and `torch.accelerator`."""
