"""Taking a run on from its compared steps to its own end, with its run shrunk as its models are."""
