"""One kernel as a script that makes inputs, runs it, checks it and times it, with no need of this package."""
