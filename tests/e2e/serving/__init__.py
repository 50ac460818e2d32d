"""A package, so that its clusters go down when its tests are done."""
