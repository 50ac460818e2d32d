"""Planning how the workers of a new plan take the place of those that are running."""
