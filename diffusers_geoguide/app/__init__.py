"""A web page to try guidance in. Only `page` needs Gradio."""
