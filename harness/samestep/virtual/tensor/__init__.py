"""The methods and factories by which a program puts tensors on a device and asks where they are."""
