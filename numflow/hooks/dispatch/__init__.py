"""The monitored session, and how it decides which hooks to call and calls them."""
