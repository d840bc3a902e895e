"""`python -m jaxconv check`: is this machine sound?"""
