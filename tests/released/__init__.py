"""What earlier releases promised their users, checked against files that those releases wrote.

Never edit a release's folder to make a test pass. A later release may add to what is listed there,
and may change none of it.
"""
