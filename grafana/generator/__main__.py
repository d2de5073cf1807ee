from grafana.generator import files

for path, text in files():
    path.write_text(text)
