"""Declares the forms of logged requests, each as a pydantic model in a file of its own.

- An API's form gives a `Request` from a request's body, and messages from a response. `apis.py`
  lists them: OpenAI's three, Anthropic's, Gemini's and Bedrock's.
- A log's form gives a `Request` from a whole row. `rows.py` lists them: LiteLLM's, Langfuse's
  and OpenTelemetry's, and `gateway.py` for bare requests and those in an envelope.
"""
