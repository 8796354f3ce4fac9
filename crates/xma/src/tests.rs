use std::sync::Mutex;

use crate::ops::Fill;
use crate::{DType, Graph, Result, Tensor};

/// A device graph would leave such work out, where the CPU would run it at each replay.
#[test]
fn a_graph_refuses_work_on_another_stream() {
    let [own, other] = [(); 2].map(|()| crate::open("cpu").unwrap());
    let works: [fn(&mut Tensor) -> Result<()>; 2] = [
        |foreign| {
            let stream = foreign.stream().clone();
            Fill::new(foreign.view_mut(), 1.0).run(&stream)
        },
        |foreign| foreign.view_mut().write(&[1.0f32]),
    ];
    for work in works {
        let [mut state, foreign] = [&own, &other].map(|stream| Tensor::zeros(stream, DType::F32, &[1]).unwrap());
        let foreign = Mutex::new(foreign);
        let mut graph = Graph::capture(&own, &mut state, move |_| work(&mut foreign.lock().unwrap())).unwrap();
        let message = graph.replay(&mut state).unwrap_err().to_string();
        assert!(message.contains("another stream's graph"), "{message}");
    }
}
