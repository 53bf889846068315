"""OpenAI's own client. Start `citric serve`, then: python openai_client.py [URL]"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("CITRIC_API_KEY", "none"))

events = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    max_completion_tokens=200,
    stream=True,
    stream_options={"include_usage": True},
)
for event in events:
    if event.choices:
        print(event.choices[0].delta.content or "", end="", flush=True)
    elif event.usage:
        print(f"\n({event.usage.completion_tokens} tokens)")
