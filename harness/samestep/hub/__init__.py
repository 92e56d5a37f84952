"""A gateway between a checked command and the Hugging Face Hub. It passes reads, and neither weights nor writes."""

from samestep.hub.environment import variables
from samestep.hub.gateway import Gateway

__all__ = ["Gateway", "variables"]
