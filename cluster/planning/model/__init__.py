"""What the plan takes from the model's files, and what it refuses for them."""
