"""The limits that keep one client from using up the server's memory or time."""

# Connections.
SPARE_CONNECTIONS = 4096  # These come on top of one for each choice that the server can hold.
MAX_HEADERS = 100
MAX_HEADER_BYTES = 64 * 2**10
MAX_PIPELINED_REQUESTS = 16
HEADER_SECONDS = 30
UNREAD_SECONDS = 30  # A client has this long to read what was written to it.
# A client must drop an idle connection sooner than this, or a request may be lost as the server
# closes it.
IDLE_SECONDS = 120
SHUTDOWN_SECONDS = 120

# Bodies.
MAX_BODY_BYTES = 2 * 2**20
# With a vision encoder, this takes the place of the limits on a body and on a stored conversation.
MAX_BYTES_WITH_IMAGES = 96 * 2**20
MAX_BODY_CHUNKS = 8192
BODY_SECONDS = 30
MAX_MESSAGES = 4096
MAX_CHOICES = 128
MAX_PROMPT_TOKENS = 2**21  # This counts each choice's prompt.
MAX_PIXEL_BYTES = 256 * 2**20  # This counts each choice's resized images.
MAX_PROMPT_LOGPROBS = 2**20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024  # This bounds both logit_bias and stop_token_ids.
MAX_TOKENIZER_RESPONSE_BYTES = 4 * 2**20

# Memory, for the bodies that wait for a worker and the responses that wait for their client.
MAX_HELD_BYTES = 512 * 2**20
SMALL_BYTES = 64 * 2**10  # Any request may hold this much, and such bodies have their own workers.
RETRY_AFTER_SECONDS = 1

# Stored responses.
MAX_STORED_BYTES = 256 * 2**20
MAX_CONVERSATION_BYTES = 8 * 2**20  # This bounds the stored items that one request refers to.
STORE_SECONDS = 3600

# Child processes.
WORKER_WAIT_SECONDS = 30
WORKER_START_SECONDS = 120
JOB_SECONDS = 10
BYTES_PER_EXTRA_SECOND = 4 * 2**20  # A large body has images, which take long to decode.
JOB_MEMORY_BYTES = 2**30
STEP_SECONDS = 300
