"""Adapters from the layouts that data comes in to the rows and messages that the parser reads, which are OpenAI's."""
