"""The sessions between the routers and the dispatcher: their messages, and both of their ends."""
