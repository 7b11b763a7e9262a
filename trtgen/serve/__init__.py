"""The HTTP server, with OpenAI's and Anthropic's APIs.

`app` has the routes, and `handler` takes a request from its body to its last byte. Each API has a
folder, which translates its bodies into trtgen's requests and trtgen's chunks into its responses.
`protocol` has what the APIs share, and `processes` the processes that work for the front end.
"""
