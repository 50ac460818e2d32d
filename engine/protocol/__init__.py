"""The messages between the dispatcher and the workers, and how they are sent."""
