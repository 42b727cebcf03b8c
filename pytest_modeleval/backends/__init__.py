"""Model backends: one client per protocol, and the code that installs and starts local servers."""
