"""The scripts behind a scenario's `trainer`. Each module here whose name has no leading underscore is one.

Its `build` takes a `Run`, and returns a Trainer or another object with a `train` method. A recipe knows nothing of the
observer, which watches it as it would any command.
"""
