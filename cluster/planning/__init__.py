"""From a cluster file to each process's settings. deployment.py gives the order of the steps."""
