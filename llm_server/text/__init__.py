"""Pure rules about text: fitting it to a context, rewriting prompts, assembling a reply."""
