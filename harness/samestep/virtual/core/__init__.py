"""The devices, the labels that put storages on them, and the reports of broken rules."""
