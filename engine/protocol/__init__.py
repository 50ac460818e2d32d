"""The messages between the router and the workers, and how they are sent."""
