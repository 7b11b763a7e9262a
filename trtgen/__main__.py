from trtgen.cli.commands import main

main()
