"""Storing what enters the first steps of a run, and giving it to a further run that is plainer in some way."""
