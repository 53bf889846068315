"""A chat in the terminal: python streaming_chat.py [MODEL]"""

import sys

import citric_rs

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"

with citric_rs.load(model) as llm:
    print("Type a message. Ctrl-D ends the chat.")
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer = ""
        # The earlier turns are found in the prefix cache, and are not computed again.
        for chunk in llm.stream(messages, max_tokens=512, seed=0):
            print(chunk.text, end="", flush=True)
            answer += chunk.text
        print()
        messages.append({"role": "assistant", "content": answer})
