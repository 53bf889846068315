"""Batch jobs: a file of prompts in, a file of replies out, in bounded memory."""
