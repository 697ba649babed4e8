"""One library call for each command."""
