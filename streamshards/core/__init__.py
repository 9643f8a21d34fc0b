"""The contracts of sources, transforms and operators, and what all layers share."""
