// Answers each connection with how many it has had, after giving a part of its heap back.
package main

import (
	"bytes"
	"fmt"
	"net"
	"runtime/debug"
)

const size = 1 << 20

// Go clears no memory that it has returned to the kernel, since it expects zeros there.
func filled(value int) []byte {
	block := make([]byte, size)
	expect(block, 0)
	for at := range block {
		block[at] = byte(value)
	}
	return block
}

func expect(block []byte, value int) {
	if bytes.Count(block, []byte{byte(value)}) != size {
		panic("the heap has changed")
	}
}

func main() {
	listener, err := net.Listen("tcp", ":7000")
	if err != nil {
		panic(err)
	}
	blocks := make([][]byte, 32)
	for count := 1; ; count++ {
		connection, err := listener.Accept()
		if err != nil {
			panic(err)
		}
		for at := count % 4; at < len(blocks); at += 4 {
			blocks[at] = nil
		}
		debug.FreeOSMemory()
		for at := range blocks {
			if blocks[at] == nil {
				blocks[at] = filled(at + 1)
			}
			expect(blocks[at], at+1)
		}
		fmt.Fprintln(connection, count)
		connection.Close()
	}
}
