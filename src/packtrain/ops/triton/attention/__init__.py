"""Flash attention over a token trie, in Triton."""
