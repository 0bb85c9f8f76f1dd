"""OpenAI's files and fine-tuning jobs, as a translation onto uploads and projects."""
