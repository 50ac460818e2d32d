"""The classes of tool-call formats. The rows of ../registry.py give them their markers."""
