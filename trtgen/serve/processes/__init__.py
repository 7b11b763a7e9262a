"""The server's child processes, each beside the front end's handle on it.

The model process has the device and runs the engine loop. It takes `Request`s and gives
`RequestOutput`s. Worker processes do the work whose cost a client controls, such as tokenizing.
"""
