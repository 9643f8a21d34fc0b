"""What sources, stages and operators implement, and what travels between them."""
