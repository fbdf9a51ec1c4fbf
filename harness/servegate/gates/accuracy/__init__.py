"""The accuracy gate, which drives lm-eval."""
