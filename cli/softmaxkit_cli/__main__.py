from softmaxkit_cli.main import main

main()
