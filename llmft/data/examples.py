from llmft.examples import Example, Examples, Tokens

__all__ = ["Example", "Examples", "Tokens"]
