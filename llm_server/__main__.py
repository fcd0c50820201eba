from llm_server.cli import main

main()
