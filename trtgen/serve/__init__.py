"""An HTTP server with OpenAI's API, in three kinds of process.

The front end speaks HTTP and turns samples into events (`handler`). Workers turn bodies into inputs
(`intake`). One process has the device and runs the loop (`loop_process`).
"""
