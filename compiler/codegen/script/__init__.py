"""One kernel as a script that needs only torch and the kernel's own compiler: it makes inputs, runs, checks and times."""
