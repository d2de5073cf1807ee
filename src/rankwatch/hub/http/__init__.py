"""The hub's HTTP servers: routes, access control, ports and service discovery."""
